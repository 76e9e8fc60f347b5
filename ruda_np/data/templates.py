"""Moved."""

from ruda_np.models.chat_templates import ChatTemplate as ChatTemplate
