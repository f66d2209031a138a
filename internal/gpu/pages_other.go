//go:build !linux

package gpu

import (
	"errors"
	"time"
)

// No driver opens here, so nothing gets as far as these.

func createPages(int, bool) (*pages, error) { return nil, errors.ErrUnsupported }
func openPages(pagesName) (*pages, error)   { return nil, errors.ErrUnsupported }
func (pagesName) held() bool                { return false }
func (p *pages) hide()                      {}
func (p *pages) unmap() error               { return nil }
func nap(d time.Duration)                   { time.Sleep(d) }
