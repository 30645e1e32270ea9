# Your own images: add --data.path. No class is held out.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
data:
  class_path: dfc.datamodules.FolderDataModule
