"""Estimators for raw tables, over `polymlp.ensemble`.

columns                 a table as columns, matched to those of training
type_inference          whether a column holds numbers, dates, durations or categories
parsing/                the values of number, date and duration cells
levels                  the identity of a category across spellings and types
date_parts              the month, day, weekday and time of day of a date
target_encoding         out-of-fold mean targets, for the levels of a column or of a pair
encoding                what is learned about each column and each encoded pair
pair_selection          which pairs of categorical columns are encoded
stacked_encoders        the encoding formulas, for many columns at once
table_encoder           from parsed columns to features, by those formulas
features                encoded rows, as the ensemble reads them
prediction              from parsed columns to the ensemble's outputs, compiled for few rows
training_data           the arguments of `fit`, parsed and checked
base                    `fit`
class_weights           the classifier's `class_weight`
regression_targets      the regressor's `loss`, and the transforms of its targets
classifier, regressor   the targets of the task, and the prediction methods
trend                   the trends that the regressor extrapolates
heads/                  calibration, and predictions from the ensemble's outputs
"""
