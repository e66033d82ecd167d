"""Time a model beside its source."""
