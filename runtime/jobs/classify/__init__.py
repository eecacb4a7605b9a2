"""Labelling a text, by scoring every label and correcting the scores for the model's bias.

task         the caller's arguments, checked
prompts      what the model is asked
calibration  from scores to probabilities
cache        keeps each task's calibration, for callers on any thread
classifier   makes the requests, and the result
"""

from maskloop.runtime.jobs.classify.classifier import Classifier
from maskloop.runtime.jobs.classify.task import Examples, Labels

__all__ = ["Classifier", "Examples", "Labels"]
