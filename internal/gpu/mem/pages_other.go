//go:build !linux

package mem

import (
	"errors"
	"time"
)

// No driver opens here, so nothing gets as far as these.

func CreatePages(int, bool) (*Pages, error) { return nil, errors.ErrUnsupported }
func OpenPages(PagesName) (*Pages, error)   { return nil, errors.ErrUnsupported }
func (PagesName) Held() bool                { return false }
func (p *Pages) Hide()                      {}
func (p *Pages) unmap() error               { return nil }
func sleep(d time.Duration)                 { time.Sleep(d) }
