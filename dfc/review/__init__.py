"""Looking at images: the audit of a folder, and the one page that shows it, alarms and discoveries."""
