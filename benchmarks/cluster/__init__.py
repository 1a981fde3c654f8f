"""The measurements of docs/reference/scaling.md. They need Linux, and most need root."""
