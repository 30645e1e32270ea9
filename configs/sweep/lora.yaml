# LoRA against both cross-entropy baselines: 11 datasets x 3 methods x 5 seeds = 165 runs.
datasets: [butterfly, cards, colon, eurosat, fashion, food, garbage, plant, rock, tissue, yoga]
methods: [ce_resnet, ce_dinov2, lora]
seeds: [0, 1, 2, 3, 4]
