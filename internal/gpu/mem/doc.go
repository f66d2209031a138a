// Package mem has the memory that GPU calls use: pinned pages with the flags in them, regions of GPU memory, and frees
// that are deferred while a stream waits.
package mem
