//go:build !linux || tutti_static

package driver

import "errors"

var errAbsent = errors.New("this build has no GPU support; build for Linux, without the tag tutti_static")

// Count returns the number of GPUs.
func Count() (int, error) { return 0, errAbsent }

// Open returns the driver of a GPU.
func Open(ordinal int) (Driver, error) { return nil, errAbsent }
