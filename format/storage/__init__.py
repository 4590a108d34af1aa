"""Bytes on disks and in buckets, behind one interface whose only primitive is create-if-absent."""
