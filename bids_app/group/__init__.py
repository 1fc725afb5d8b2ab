"""The group level: join features to labels, evaluate, train and predict."""
