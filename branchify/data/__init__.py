"""Folders, images and augmentation."""
