# RealWaste: 9 materials. The defaults are the paper's cross-entropy ResNet-50 recipe.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
data:
  class_path: dfc.datamodules.GarbageDataModule
