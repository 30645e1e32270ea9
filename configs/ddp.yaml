# Every GPU of the node, in mixed precision. The batch size is global, so the recipe stays the same.
trainer:
  devices: auto
  precision: bf16-mixed
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    init_args:
      timeout: "1:00:00"
