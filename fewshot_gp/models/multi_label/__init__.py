"""Several labels an image: one GP for all labels, with a probability and a threshold for each.

In shapes, N counts training rows, M new rows, C labels and D features. A target is 1 if the image has the label, 0 if
it has not, and NaN if that is unknown.
"""
