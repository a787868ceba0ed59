"""What several test files share. The tests themselves are in the folders beside this one.

The folders here are named after the features that they serve. `targets` gives every test its
framework and device. `stored_modules` stays at the top because a stored pickle names it.
"""
