"""LightningModules."""

from dfc.models.cross_entropy import CrossEntropyModule
from dfc.models.insure import InsureModule
from dfc.models.supcon import SupConModule
from dfc.models.teacher_guided import TeacherGuidedModule

__all__ = ["CrossEntropyModule", "InsureModule", "SupConModule", "TeacherGuidedModule"]
