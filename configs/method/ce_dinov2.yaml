# Cross-entropy DINOv2 ViT-S/14 (the paper's F.3, whose rate is used; its section 5.1 says 1.0e-4).
method: ce_dinov2
model:
  class_path: dfc.models.CrossEntropyModule
  init_args:
    backbone: facebook/dinov2-small
    weights: null
recipe:  # the defaults, for whatever your own configs and flags leave open
  model:
    pretrained: true
    optimizer: adam
    lr: 1.0e-5
    momentum: 0.9
    nesterov: true
    weight_decay: 5.0e-4
    schedule: cosine
    final_lr: 1.0e-6
    warmup_epochs: 0
    freeze_batch_norm: false
    average_from_step: null
  data:
    image_size: 224
    batch_size: 128
    augmentation: flip_crop
  trainer:
    max_epochs: 75
    max_steps: -1
quick_recipe:
  model: {backbone: facebook/dinov2-small, optimizer: adamw, lr: 2.0e-5, warmup_epochs: 0}
  data: {image_size: 56, batch_size: 32}
  trainer: {max_epochs: 2, max_steps: -1}
