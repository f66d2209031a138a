// Package bridge converts between the public types and the internal ones that they hide, at no cost.
package bridge

import (
	"unsafe"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/engine"
)

// Engine returns the communicator inside c, or nil for nil.
func Engine(c *tutti.Comm) *engine.Comm { return (*engine.Comm)(unsafe.Pointer(c)) }

// Comm is the inverse of Engine.
func Comm(c *engine.Comm) *tutti.Comm { return (*tutti.Comm)(unsafe.Pointer(c)) }

// View returns the view inside b.
func View(b tutti.Buffer) buffer.View { return *(*buffer.View)(unsafe.Pointer(&b)) }

// Buffer is the inverse of View.
func Buffer(v buffer.View) tutti.Buffer { return *(*tutti.Buffer)(unsafe.Pointer(&v)) }
