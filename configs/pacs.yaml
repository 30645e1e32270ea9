# PACS with INSURE, leaving one domain out: add --data.target_domain.
method: insure
model:
  class_path: dfc.models.InsureModule
  init_args:
    backbone: resnet50.tv_in1k
    bottleneck_weight: 1.0e-7
data:
  class_path: dfc.datamodules.PACSDataModule
