# A classifier that was trained elsewhere, with its own head: add --model.backbone, and --model.weights for a file.
# It is never trained, and the size and the crop of its images are by default those of its model.
method: external
model:
  class_path: dfc.models.ExternalModule
recipe:
  data:
    batch_size: 64
    held_out_fraction: 0.0  # it has learnt every class, unless --data.held_out_classes says otherwise
