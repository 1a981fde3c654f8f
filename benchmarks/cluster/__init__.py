"""The measurements of docs/scaling.md. They need Linux, and most need root for their hosts."""
