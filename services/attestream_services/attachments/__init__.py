"""The attachments service: indexes attachments, erases them by age, and removes what is erased."""
