# EuroSAT satellite tiles: 10 kinds of land use. The defaults are the paper's cross-entropy ResNet-50 recipe.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
data:
  class_path: dfc.datamodules.EuroSATDataModule
