# Domain Feature Collapse, Tables 10 and 11: the filter at other percentiles. The report's table is `per_percentile`.
# These are domain_bench's 165 runs. Those that are trained are only evaluated again, from their stored features.
datasets: [butterfly, cards, colon, eurosat, fashion, food, garbage, plant, rock, tissue, yoga]
methods: [ce_resnet, ce_dinov2, supcon]
seeds: [0, 1, 2, 3, 4]
flags: [--ood.percentiles, "[98, 99.9]"]
