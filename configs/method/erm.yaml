# ERM with DomainBed's published defaults.
method: erm
model:
  class_path: dfc.models.CrossEntropyModule
  init_args:
    backbone: resnet50.tv_in1k
    weights: null
    pretrained: true
    optimizer: adam
    lr: 5.0e-5
    momentum: 0.9
    nesterov: true
    weight_decay: 0.0
    schedule: constant
    final_lr: 1.0e-6
    warmup_epochs: 0
    freeze_batch_norm: true
    average_from_step: null
data:
  init_args:
    image_size: 224
    batch_size: 32
    augmentation: domainbed
trainer:
  max_epochs: -1
  max_steps: 5000
