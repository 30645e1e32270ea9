# TissueMNIST kidney cortex: 8 cell types. The defaults are the paper's cross-entropy ResNet-50 recipe.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
  init_args:
    backbone: resnet50.tv_in1k
data:
  class_path: dfc.datamodules.TissueDataModule
ood:
  sweep_k: true
