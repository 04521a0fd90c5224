"""Predict the labels that a scene's texts imply."""

from comodal.concepts.tagging.prediction import tag, tag_batches

__all__ = ["tag", "tag_batches"]
