# Your own <domain>/<class>/ folder with INSURE: add --data.path and --data.target_domain.
method: insure
model:
  class_path: dfc.models.InsureModule
data:
  class_path: dfc.datamodules.DomainFolderDataModule
trainer:
  max_epochs: -1
  max_steps: 5000
