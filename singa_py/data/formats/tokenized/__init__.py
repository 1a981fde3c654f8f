"""A table's texts, pairs of texts and chats, as the token ids of a pretrained model."""
