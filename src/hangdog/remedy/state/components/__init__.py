"""Says what is saved of each kind of object that a training has, and how it is put back."""
