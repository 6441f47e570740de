"""The one name of each score, which the terminal's summary and every table and figure use.

A measure is the kind of accuracy that a run selects its round by: plain or balanced. Balanced
accuracy is the mean of the classes' recalls. A score's key in results.json is built from the
measure, as in `test_accuracy` and `test_balanced_accuracy`.
"""

PLAIN, BALANCED = "accuracy", "balanced_accuracy"  # the measures

SCORE_NAMES = {  # by key
    "test_accuracy": "Test accuracy",
    "test_balanced_accuracy": "Balanced accuracy",
    "val_accuracy": "Validation accuracy",
    "val_balanced_accuracy": "Validation balanced accuracy",
    "alone_test_accuracy": "Alone",
    "alone_test_balanced_accuracy": "Alone (balanced)",
    "test_worst_tenth": "Worst tenth",
    "test_balanced_worst_tenth": "Worst tenth (balanced)",
    "unseen_test_accuracy": "Unseen clients",
    "unseen_test_balanced_accuracy": "Unseen clients (balanced)",
    "optimistic_test_accuracy": "Best round (optimistic)",
    "optimistic_test_balanced_accuracy": "Best round (optimistic, balanced)",
}
# By measure: the key of the mean score of the tenth of the clients that score lowest.
WORST_TENTH = {PLAIN: "test_worst_tenth", BALANCED: "test_balanced_worst_tenth"}
FINE_TUNING = "Fine-tuning kept"  # the name of `tuning_kept`
