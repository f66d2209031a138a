// Package bridge converts between the public types and the internal ones that they hide.
package bridge

import (
	"unsafe"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/comm"
)

// Engine returns the communicator inside c, or nil for nil.
func Engine(c *tutti.Comm) *comm.Comm {
	if c == nil {
		return nil
	}
	return comm.Public.Unwrap(c)
}

// Comm returns a public communicator around c, or nil for nil.
func Comm(c *comm.Comm) *tutti.Comm { return comm.Public.Wrap(c).(*tutti.Comm) }

// View returns the view inside b.
func View(b tutti.Buffer) buffer.View { return *(*buffer.View)(unsafe.Pointer(&b)) }

// Buffer is the inverse of View.
func Buffer(v buffer.View) tutti.Buffer { return *(*tutti.Buffer)(unsafe.Pointer(&v)) }
