"""LightningModules, and what a method of your own is written with."""

from dfc.data.batch import Batch
from dfc.models.base import ClassifierModule, Task
from dfc.models.cross_entropy import CrossEntropyModule
from dfc.models.external import ExternalModule
from dfc.models.insure import InsureModule
from dfc.models.lora import LoraModule
from dfc.models.supcon import SupConModule
from dfc.models.teacher_guided import TeacherGuidedModule
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import BackboneClassifier, Encoding

__all__ = [
    "Backbone",
    "BackboneClassifier",
    "Batch",
    "ClassifierModule",
    "CrossEntropyModule",
    "Encoding",
    "ExternalModule",
    "InsureModule",
    "LoraModule",
    "SupConModule",
    "Task",
    "TeacherGuidedModule",
]
