# DomainNet with INSURE, leaving one domain out: add --data.target_domain.
method: insure
model:
  class_path: dfc.models.InsureModule
  init_args:
    backbone: resnet50.tv_in1k
data:
  class_path: dfc.datamodules.DomainNetDataModule
  init_args:
    steps_per_epoch: 1000
