"""The colours that the plots and their legends share. Red is kept for the budget and for errors."""

KERNEL_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#8e5ea2", "#56b4e9"),
    *("#8c6d31", "#cc79a7", "#555555", "#a6b727", "#17becf"),
)
SHARE_COLOURS = "#ffffff", "#e3edf5", "#a9c6de", "#f6b26b", "#e0532f", "#9c1212", "#1a1a1a"
MASK_COLOURS = "#ffffff", "#a9c6de", "#f6b26b", "#c62828"
