"""Changes that trade error for time. Each predicts its error as a share of the budget."""
