# Supervised contrastive ResNet-50 (the paper's F.4), from scratch (its section 4.3): 10 warm-up epochs, then 500.
method: supcon
model:
  class_path: dfc.models.SupConModule
  init_args:
    backbone: resnet50.tv_in1k
    weights: null
    pretrained: false
    optimizer: sgd
    lr: 0.5
    momentum: 0.9
    nesterov: false
    weight_decay: 5.0e-4
    schedule: cosine
    final_lr: 1.0e-4
    warmup_epochs: 10
    freeze_batch_norm: false
    average_from_step: null
data:
  init_args:
    image_size: 64
    batch_size: 256
    augmentation: supcon
trainer:
  max_epochs: 510
  max_steps: -1
