//go:build !amd64

package shm

func claim(*byte, int) {}

func fetch(*byte) {}
