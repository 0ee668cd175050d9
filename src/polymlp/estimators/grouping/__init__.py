"""Finding related rows, which leak their targets if they are split between training and validation.

A grouping is an array with one label per row, counted from 0.

detection   `find_row_groups`, which merges three kinds of evidence. The first is duplicates: rows
            that are equal in every column and the target, more often than by chance
entities    rows that share an identifier, or the values of several static columns
runs        adjacent rows that are far more alike than other rows with a similar target
measures    the statistics and thresholds that those searches share
splitting   stratified folds and validation splits that keep each group whole
"""
