# INSURE on DomainBed's defaults, with weight averaging.
method: insure
model:
  class_path: dfc.models.InsureModule
recipe:  # the defaults, for whatever your own configs and flags leave open
  model:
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
    average_from_step: 100
  data:
    image_size: 224
    batch_size: 32
    augmentation: domainbed
  trainer:
    max_epochs: -1
    max_steps: 5000
quick_recipe:
  model: {backbone: resnet18.a1_in1k, optimizer: adam, lr: 3.0e-4, warmup_epochs: 0}
  data: {image_size: 64, batch_size: 64}
  trainer: {max_epochs: 6, max_steps: -1}
