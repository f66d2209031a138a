// Package ipc lets a rank use another's GPU memory: it exports allocations, maps them, and unmaps those that are freed.
package ipc
