"""Everything but the interface. Private: programs import `trickletune`."""
