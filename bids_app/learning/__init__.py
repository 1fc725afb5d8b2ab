"""scikit-learn estimators over plain array solvers."""
