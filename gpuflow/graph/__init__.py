"""The lazy graph that users build: arrays, matrices, loops and sync points."""
