"""Folders, label files, masks, images and augmentation."""
