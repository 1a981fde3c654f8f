"""Pictures: folders of files, and CIFAR's batches."""
