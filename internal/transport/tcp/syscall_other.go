//go:build !linux

package tcp

import "golang.org/x/sys/unix"

func write(fd int, head, body []byte) (int, error) { return unix.Writev(fd, [][]byte{head, body}) }
func read(fd int, p []byte) (int, error)           { return unix.Read(fd, p) }
