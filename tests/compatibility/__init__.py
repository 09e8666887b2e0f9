"""The two promises: a program keeps working, and what was stored keeps opening."""
