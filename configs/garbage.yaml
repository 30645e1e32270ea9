# RealWaste: 9 materials. The defaults are the paper's cross-entropy ResNet-50 recipe.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
  init_args:
    backbone: resnet50.tv_in1k
data:
  class_path: dfc.datamodules.GarbageDataModule
ood:
  sweep_k: true
