# Fashion-MNIST: 10 kinds of clothing. The defaults are the paper's cross-entropy ResNet-50 recipe.
method: ce_resnet
model:
  class_path: dfc.models.CrossEntropyModule
  init_args:
    backbone: resnet50.tv_in1k
data:
  class_path: dfc.datamodules.FashionDataModule
ood:
  sweep_k: true
