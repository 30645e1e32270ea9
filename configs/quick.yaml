# A real result in minutes on two cores. Each method has its own values; explicit flags win.
quick: true
