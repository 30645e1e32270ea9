# Your own <domain>/<class>/ folder with INSURE: add --data.path and --data.target_domain.
method: insure
model:
  class_path: dfc.models.InsureModule
data:
  class_path: dfc.datamodules.DomainFolderDataModule
