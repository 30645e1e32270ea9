# DomainBed, each domain in turn as the target: 22 targets x 3 methods x 3 trials = 198 runs.
# The hyperparameters are the method files' own; DomainBed's random search is not run.
datasets: [pacs, vlcs, office_home, terra_incognita, domain_net]
methods: [erm, erm_sma, insure]
seeds: [0, 1, 2]
targets:
  pacs: [art_painting, cartoon, photo, sketch]
  vlcs: [Caltech101, LabelMe, SUN09, VOC2007]
  office_home: [Art, Clipart, Product, Real World]
  terra_incognita: [location_100, location_38, location_43, location_46]
  domain_net: [clipart, infograph, painting, quickdraw, real, sketch]
